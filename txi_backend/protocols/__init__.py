"""Requests and replies of TGI, TEI and OpenAI-style servers, as bytes. No I/O."""
