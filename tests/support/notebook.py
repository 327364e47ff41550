"""A script that uses JupyterLab as a browser does."""

# Talks to JupyterLab as a browser would: argv is the port, the token and what to do.
BROWSER = """
    import asyncio, http.client, uuid
    from tornado.httpclient import HTTPRequest
    from tornado.websocket import websocket_connect
    port, token, action = sys.argv[1:4]
    auth = {"Authorization": f"token {token}"}

    def call(method, path, headers):
        connection = http.client.HTTPConnection("localhost", int(port))
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()

    async def run_notebook(path):
        cells = json.loads(call("GET", f"/api/contents/{path}", auth)[1])["content"]["cells"]
        kernel = json.loads(call("POST", "/api/kernels", auth)[1])["id"]
        url = f"ws://localhost:{port}/api/kernels/{kernel}/channels"
        socket = await websocket_connect(HTTPRequest(url, headers=auth))
        for cell in (cell for cell in cells if cell["cell_type"] == "code"):
            header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "session": "s", "version": "5.3"}
            content = {"code": cell["source"], "silent": False}
            request = {"header": header, "parent_header": {}, "metadata": {}, "content": content, "channel": "shell"}
            socket.write_message(json.dumps(request))
            while True:
                message = json.loads(await socket.read_message())
                assert message["msg_type"] != "error", message
                print(message["content"].get("text", ""), end="")
                answers = message["parent_header"].get("msg_id") == header["msg_id"]
                if answers and message["content"].get("execution_state") == "idle":
                    break

    async def open_dashboard(path):
        url = f"ws://localhost:{port}{path}?token={token}"
        await (await websocket_connect(HTTPRequest(url, headers=auth), subprotocols=["bokeh", "x"])).read_message()

    if action == "quit":
        call("POST", "/api/shutdown", auth)
    elif action.endswith("/ws"):
        asyncio.run(open_dashboard(action))
    elif action.endswith(".ipynb"):
        asyncio.run(run_notebook(action))
    else:
        print(*(call("GET", action, headers)[0] for headers in (auth, {}, {"Authorization": "token x"})))
"""
