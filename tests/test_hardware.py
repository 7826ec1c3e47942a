import pytest

from dreamer_tf import hardware


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "5000"}),
        ("5:cpu:/x\n4:memory:/job", {"memory/job/memory.limit_in_bytes": "5000"}),
        ("0::/", {"memory.max": "5000"}),
    ],
)
def test_memory_is_the_tightest_limit_of_the_job(tmp_path, membership, limits):
    assert hardware.memory_bytes(tmp_path) > 1e9
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, content in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert hardware.memory_bytes(tmp_path) == 5000
