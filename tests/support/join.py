"""Helper functions for scripts that wait for nodes to join and leave."""

# The test tells it what to do through files. `step(name)` says that it has got there, and waits to go on.
TOOLS = """
    from distributed import wait
    client = Client()

    def step(name):
        print(name, flush=True)
        hold(name)

    def of_joiner():
        client.wait_for_workers(2, timeout=170)
        found = client.run(lambda dask_worker: dask_worker.name)
        return [address for address, name in found.items() if name.split("-")[-2] != "0"]

    def noted(name, until=None):
        with open("starts", "a") as file:
            file.write(f"{name}\\n")
        if until:
            hold(until)
        return name
"""
