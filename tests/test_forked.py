"""The fork server that other tests rely on: it must be quick, and must not hide a failure."""

from support import command, forked


def script(folder, code):
    (folder / "script.py").write_text(code)
    return folder / "script.py"


def test_a_process_starts_with_all_imported_and_only_one_thread(tmp_path):
    """multiprocessing says nothing if a preloaded module fails to import."""
    code = "import os, sys, psutil\n"
    code += "print('support.preloaded' in sys.modules, psutil.Process().parent().num_threads(), os.environ['WORD'])"
    with forked.started(script(tmp_path, code), WORD="own") as process:
        assert command.finish(process).stdout == "True 1 own\n"


def test_a_rank_that_fails_ends_the_others_and_the_run(tmp_path):
    code = "import os, signal\nassert os.environ['RANK'] == '0', 'the cause'\nsignal.pause()"
    done = forked.run_ranks(2, script(tmp_path, code))
    assert done.returncode == 1 and "AssertionError: the cause" in done.stderr
