from lowvit.cli.main import main

main()
