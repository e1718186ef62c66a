"""Becomes the test server, as far as its caller can see. `mcp_server.py` forks one, which saves importing the SDK."""

import json
import os
import socket
import sys

with socket.socket(socket.AF_UNIX) as link:
    link.connect(sys.argv[1])
    socket.send_fds(link, [json.dumps([sys.argv[2:], os.getcwd(), dict(os.environ)]).encode()], [0, 1])
    os.close(1)
    link.recv(1)  # which returns when the server has ended
