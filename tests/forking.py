"""Running assertions in a forked child."""

import os
import signal
import traceback


def run_in_child(function):
    if not (child_id := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    assert os.waitpid(child_id, 0)[1] == 0
