"""Jobs on a local Ray cluster."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from samples import AUGMENT, CROP, snapshot, write_folder

import warpfeed as wf
from warpfeed import datasets, ops
from warpfeed.cli import main

os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}  # stay on loopback
ray = pytest.importorskip("ray")


@pytest.fixture(scope="module")
def address():
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for number in range(2):
        gpus = int(torch.cuda.is_available() and not number)
        cluster.add_node(num_cpus=1, num_gpus=gpus, object_store_memory=80 << 20, include_dashboard=False)
    yield cluster.address
    cluster.shutdown()


@pytest.fixture
def source(tmp_path):
    write_folder(tmp_path / "in", range(64))[20].write_bytes(b"")
    return datasets.ImageFolder(tmp_path / "in")


def test_the_command_gives_one_machines_bytes(address, source, tmp_path):
    flags = ["--resize", "9", "--shard-size", "4", "--skip-bad"]
    main(["preprocess", source.root, str(tmp_path / "there"), *flags, "--ray", address])
    main(["preprocess", source.root, str(tmp_path / "here"), *flags])
    assert snapshot(tmp_path / "there") == snapshot(tmp_path / "here")
    assert not ray.is_initialized()


def test_a_worker_is_killed_halfway(address, source, tmp_path):
    driver, out, killed = os.getpid(), tmp_path / "there", tmp_path / "killed"

    def die_once(images):
        if os.getpid() != driver and len(list(out.glob("*.npy"))) >= 6 and not killed.exists():
            killed.write_text(str(len(list(out.glob("*.npy")))))
            os.kill(os.getpid(), signal.SIGKILL)
        return images

    recipe, options = [*AUGMENT, ops.Lambda(die_once)], {"format": "npy", "shard_size": 4, "on_error": "skip"}
    wf.preprocess(source, recipe, out, ray=address, **options)
    wf.preprocess(source, recipe, tmp_path / "here", **options)
    assert 6 <= int(killed.read_text()) < 16
    assert snapshot(out) == snapshot(tmp_path / "here")


def test_a_workers_error_arrives_as_it_is(address, source, tmp_path):
    with pytest.raises(wf.ImageError, match=r"^Cannot load .*040\.jpg: the file is empty$"):
        wf.preprocess(source, CROP, tmp_path / "out", shard_size=4, ray=address)
    assert wf.preprocess(source, CROP, tmp_path / "out", shard_size=4, on_error="skip").samples == 63


def test_nodes_that_do_not_see_the_files_skip_nothing(address, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    relative = [(os.path.relpath(path), label) for path, label in source]
    options = {"on_error": "skip", "ray": address}
    with pytest.raises(wf.StoreError, match="All nodes must see the same files"):
        wf.preprocess(relative, [], tmp_path / "out", **options)
    with pytest.raises(FileNotFoundError, match="a file system that all nodes share"):
        wf.preprocess(source, [], Path("/proc/self/cwd/private"), **options)


def test_nothing_else_needs_ray(source, tmp_path):
    program = "import sys; sys.modules['ray'] = None; from warpfeed.cli import main; a = sys.argv[1:]\n"
    program += "main([*a, 'plain']); main([*a, 'spread', '--ray'])"
    command = [sys.executable, "-c", program, "preprocess", "--skip-bad", "--device", "cpu", source.root]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "plain holds 63 samples" in result.stdout
    assert result.stderr == "warpfeed: A cluster needs Ray. Run `pip install ray`, on all nodes.\n"
