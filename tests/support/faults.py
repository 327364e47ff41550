"""A script that handles SIGTERM."""

GRACEFUL = """
    client = Client()
    def save(number, _):
        signal.signal(number, signal.SIG_IGN)  # it may come twice, and a client's call inside another can deadlock
        print("saved", number, client.submit(sum, [20, 22]).result(), flush=True)
        os._exit(0)
    signal.signal(signal.SIGTERM, save)
    signal.signal(signal.SIGINT, save)
    print("holding", flush=True)
    hold()
"""
