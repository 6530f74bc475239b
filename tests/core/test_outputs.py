"""Outputs land whole or not at all, and never cost the user a file."""

import itertools
import json
import os
import shutil
import signal
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import opfuse
from opfuse.core import io
from opfuse.core.io import blobs, folders
from support import model, normal, python

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def filled(value, folder):
    """A model with external weights that all equal the value."""
    folder.mkdir(exist_ok=True)
    proto = model("(float[300] x) => (float[300] y) { y = Add(x, w) }", w=np.full(300, value, np.float32))
    proto.doc_string = str(value)
    onnx.save(proto, folder / "m.onnx", save_as_external_data=True, location="m.onnx.data")
    return io.serialize(io.load(folder / "m.onnx"))


def value_of(path):
    proto = onnx.load(path)
    assert set(numpy_helper.to_array(proto.graph.initializer[0])) == {int(proto.doc_string)}
    return int(proto.doc_string)


def contents(folder):
    return {
        each.relative_to(folder).as_posix(): each.read_bytes() for each in folder.rglob("*") if each.is_file()
    }


def is_killed(job, step, number=signal.SIGKILL):
    """Runs the job in a child that gets the signal before one of its file operations."""
    if not (child := os.fork()):
        steps = itertools.count()

        def count(event, _):
            if event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir") and next(steps) == step:
                os.kill(os.getpid(), number)

        try:
            sys.addaudithook(count)
            job()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -number)
    return status != 0


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP])
def test_a_save_that_is_killed_at_any_step_leaves_one_whole_model(tmp_path, number):
    if signal.getsignal(number) == signal.SIG_IGN:
        pytest.skip("the signal is ignored here, as under nohup")
    new, seen = filled(2, tmp_path / "new"), set()
    for step in itertools.count():
        filled(1, folder := tmp_path / str(step))
        was_killed = is_killed(lambda: new.save(folder / "m.onnx"), step, number)
        seen.add(value_of(folder / "m.onnx"))
        assert number == signal.SIGKILL or not list(folder.glob(".*"))
        if not was_killed:
            break
    assert seen == {1, 2}


def test_copies_of_earlier_graphs_keep_their_weights_and_no_data_is_stored_twice(tmp_path):
    versions, path = [filled(value, tmp_path / str(value)) for value in range(3)], tmp_path / "out" / "f.onnx"
    for value in 0, 1, 2, 1, 0, 2:
        versions[value].save(path)
        copy = path.with_name(f"copy{value}.onnx")
        assert not copy.exists() or copy.read_bytes() == path.read_bytes()
        shutil.copy(path, copy)
    assert [value_of(path.with_name(f"copy{value}.onnx")) for value in range(3)] == [0, 1, 2]
    assert len(list(path.parent.glob("*.data"))) == 3
    assert path.with_name("f.onnx.data").read_bytes() == bytes(1200)


def write_folder(path, files, sources=()):
    def listed(folder):
        return json.loads((folder / folders.MANIFEST).read_bytes())

    with folders.writing(path, listed, sources) as folder:
        for name, content in files.items():
            folder.write(name, content, executable=name.endswith(".sh"))
        folder.write(folders.MANIFEST, json.dumps(folder.names))


def test_a_folder_that_is_killed_at_any_step_is_never_vouched_for_and_can_be_written_again(tmp_path):
    old = {"run.sh": "old", "gone/a": "old", "sub/m.onnx": filled(1, tmp_path / "1")}
    new = {"run.sh": "new", "added": "new", "sub/m.onnx": filled(2, tmp_path / "2")}
    write_folder(tmp_path / "old", old)
    write_folder(shutil.copytree(tmp_path / "old", tmp_path / "new"), new)
    before, after = contents(tmp_path / "old"), contents(tmp_path / "new")
    assert not {"gone/a", "sub/m.onnx.data"} & after.keys()
    assert os.access(tmp_path / "new" / "run.sh", os.X_OK)
    cut_off = 0
    for step in itertools.count():
        folder = shutil.copytree(tmp_path / "old", tmp_path / f"step{step}")
        if not is_killed(lambda: write_folder(folder, new), step):  # noqa: B023
            break
        if (folder / "sub/m.onnx").exists():
            value_of(folder / "sub/m.onnx")
        cut_off += folders.was_cut_off(folder)
        if step % 2:
            folders.recover(folder)
        visible = {name: data for name, data in contents(folder).items() if not name.startswith(".")}
        assert visible in (before, after) or (folders.MANIFEST not in visible and not step % 2)
        write_folder(folder, new)
        assert contents(folder) == after
    assert cut_off > 4


def test_a_folder_replaces_only_what_it_listed_and_did_not_read(tmp_path):
    write_folder(folder := tmp_path / "out", {"a": "1", "b": "1"})
    (folder / "mine").write_text("mine")
    (folder / "in the way").write_text("mine")
    os.link(folder / "b", tmp_path / "source")
    before = contents(folder)
    for name, message in ("mine", "not from an earlier"), ("b", "input"), ("in the way/c", "cannot write"):
        with pytest.raises(opfuse.OpfuseError, match=message):
            write_folder(folder, {"a": "2", name: "2"}, [tmp_path / "source"])
        assert contents(folder) == before
    write_folder(folder, {}, [tmp_path / "source"])
    assert contents(folder).keys() == before.keys() - {"a"}


def test_a_copy_of_a_rank_keeps_its_weights_when_the_folder_is_written_again(tmp_path):
    def shard(seed):
        text = (
            "(float[N, 64] h, int64[N] t) => (float y) { z = MatMul(h, w) y = SoftmaxCrossEntropyLoss(z, t) }"
        )
        opfuse.shard(model(text, w=normal(64, 600, seed=seed)), tmp_path, 2)

    shard(0)
    copy = shutil.copy(tmp_path / "rank0.onnx", tmp_path / "copy.onnx")
    first = onnx.load(copy)
    for seed in 1, 2:
        shard(seed)
        assert onnx.load(copy) == first != onnx.load(tmp_path / "rank0.onnx")
    assert len(list(tmp_path.glob("*.data"))) == 4
    assert opfuse.ShardedSession(tmp_path).output_names == ["y"]


def test_a_folder_holds_one_file_open_at_a_time(tmp_path):
    with folders.writing(tmp_path, lambda _: []) as folder:
        before = len(os.listdir("/dev/fd"))
        for index in range(50):
            folder.write(str(index), "text")
        assert len(os.listdir("/dev/fd")) <= before
        folder.write(folders.MANIFEST, "")


def test_data_files_beyond_the_limit_are_opened_for_each_read(tmp_path, monkeypatch):
    monkeypatch.setattr(blobs, "_MAX_HELD", 2)
    weights = {f"w{index}": normal(300, seed=index) for index in range(20)}
    proto = model(f"() => (float[300] y) {{ y = Sum({', '.join(weights)}) }}", **weights)
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    before = len(os.listdir("/dev/fd"))
    loaded = io.serialize(io.load(tmp_path / "m.onnx"))
    assert len(os.listdir("/dev/fd")) <= before + 2
    stored = {each.name: each.raw_data for each in loaded.to_proto().graph.initializer}
    assert stored == {name: array.tobytes() for name, array in weights.items()}
    (tmp_path / "w18").replace(tmp_path / "w19")
    with pytest.raises(opfuse.OpfuseError, match="w18 cannot be read any more"):
        loaded.to_proto()


def test_sigterm_unwinds_a_command_and_still_ends_it():
    code = """if True:
        import signal, opfuse.cli
        def command(*_, **__):
            try:
                signal.raise_signal(signal.SIGTERM)
            finally:
                print("cleaned up", flush=True)
        opfuse.cli.app = command
        opfuse.cli.main()"""
    done = python("-c", code)
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGTERM, "cleaned up\n", "")
