"""Results go from the workers to the job's command without the scheduler, and a lost worker holds nothing up."""

import pytest

COUNTED = """
    def count_gathers(dask_scheduler):
        gather, dask_scheduler.gathers = dask_scheduler.handlers["gather"], 0

        async def counting(**message):
            dask_scheduler.gathers += 1
            return await gather(**message)

        dask_scheduler.handlers["gather"] = counting

    def passes_scheduler(fetch):
        before = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.gathers)
        assert fetch() == 3
        return client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.gathers) > before

    import dask
    client = Client()
    client.run_on_scheduler(count_gathers)
    three = client.submit(sum, [1, 2])
    assert not passes_scheduler(three.result)
    assert not passes_scheduler(lambda: client.gather([three])[0])
    assert not passes_scheduler(dask.delayed(sum)([3]).compute)
    assert passes_scheduler(lambda: client.gather(three, direct=False))
    assert passes_scheduler(Client(direct_to_workers=False).submit(sum, [2, 1]).result)
"""
FROZEN = """
    import threading, psutil
    client = Client()
    frozen, other = client.nthreads()
    worker = psutil.Process(client.run(os.getpid)[frozen])
    three = client.submit(sum, [1, 2], workers=[frozen], allow_other_workers=True)
    assert three.exception() is None and client.who_has([three])[three.key] == (frozen,)
    if {has_connected}:
        three.result()
    worker.suspend()

    async def give_up(dask_scheduler):
        await dask_scheduler.remove_worker(frozen, stimulus_id="test")

    def once_it_is_asked():
        while frozen not in client.rpc.occupied or {has_connected} and not client.rpc.occupied[frozen]:
            time.sleep(0.05)
        client.run_on_scheduler(give_up)

    threading.Thread(target=once_it_is_asked).start()
    assert three.result(timeout=100) == 3
    worker.kill()
"""


def test_results_pass_the_scheduler_only_if_the_user_says_so(any_dask):
    assert "does not fit" not in any_dask.run(COUNTED, "--workers", 1).exits(0).stderr


@pytest.mark.parametrize("has_connected", [True, False])
def test_a_result_on_a_frozen_worker_arrives_once_that_is_given_up(any_dask, has_connected):
    any_dask.run(FROZEN.format(has_connected=has_connected), "--workers", 2).exits(0)
