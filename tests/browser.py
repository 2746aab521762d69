"""Run a script in headless Chromium, on a folder that is served from this machine."""

import json
import os
import queue
import shutil
import subprocess
import tempfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

CHROMIUM = shutil.which("chromium")
_FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync".split()
_FLAGS += ["--disable-component-update"] + ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
_PAGE = """<!doctype html><meta charset="utf-8"><body><script type="module">
const answer = await (async () => { %s })().catch((error) => ({ error: String(error.stack ?? error) }));
await fetch("/", { method: "POST", body: JSON.stringify(answer) });
</script>"""


def in_chromium(folder, script, seconds=120):
    """What the body of an async function returns."""
    answers = queue.Queue()

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path != "/":
                return super().do_GET()
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write((_PAGE % script).encode())

        def do_POST(self):
            answers.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder))
    with server, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = [CHROMIUM, *_FLAGS, f"--user-data-dir={profile}", f"http://127.0.0.1:{server.server_port}/"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as browser:
            try:
                answer = answers.get(timeout=seconds)
            finally:
                browser.terminate()
                server.shutdown()
    assert "error" not in answer, answer["error"]
    return answer
