from tests.system.chaos.storm import FAULTS, run


def test_one_fault_of_each_kind_and_a_few_more_lose_nothing(tmp_path, postgresql, seaweedfs):
    struck, seen = run(tmp_path, postgresql, seaweedfs, faults=14, seed=0, workers=3, pause=0.3)
    assert struck.keys() == FAULTS.keys()
    assert seen["succeeded"] > 0 < seen["joined"]
