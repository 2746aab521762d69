"""The C library that runs exported models, its Python and JavaScript faces, and its builder."""
