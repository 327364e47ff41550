"""A client changes nothing for the tasks of another, and no task runs a module that is not its script's."""


def test_on_a_node_that_lacks_the_scripts_folder_no_file_goes_astray(slurm, testbed):
    script = """
        client = Client()
        def write(): open("result", "w").close()
        futures = {name[:2]: client.submit(write, workers=[name], pure=False) for name in ("n1-0-0", "n2-1-0")}
        print(json.dumps({node: type(future.exception()).__name__ for node, future in futures.items()}))
    """
    folder = f"/scratch/{slurm.dir.name}"
    command = f"mkdir {folder} && cd {folder} && python {slurm.script(script)}"
    job = slurm.start("srun", "-N2", "-w", "n1,n2", "curator-cluster", "run", "--command", command)
    assert job.json() == {"n1": "NoneType", "n2": "FileNotFoundError"}
    assert not (slurm.dir / "result").exists()
    assert "Cannot enter the script's directory" in slurm.logs()
