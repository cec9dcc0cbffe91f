"""A small model server with TGI's, TEI's and OpenAI's routes: `python -m txi_backend.builtin --help`.

It is a program of its own and imports nothing else from this project.
"""
