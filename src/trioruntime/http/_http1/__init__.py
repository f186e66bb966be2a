"""HTTP/1.0 and HTTP/1.1, on the httptools parser. Only `protocol` does I/O or uses Trio."""
