"""The order in which calls get memory and the device, on a fake device and a fake clock."""

from concurrent.futures import Future

import numpy as np
import pytest

from ddpm_prep import Limits, TooLarge, Unavailable
from ddpm_prep.errors import OutOfMemory
from ddpm_prep_server.models.stage import Inputs, Stage
from ddpm_prep_server.sharing.admission import Admission, Reservation
from ddpm_prep_server.sharing.cancellation import Cancelled, TurnedAway
from ddpm_prep_server.sharing.turns import ForwardPass, QueuedCall, Turns

STAGE = Stage("m", "denoiser", print)


class Bench:
    """It is the device and the clock. A pass takes two seconds, and its input names its caller."""

    lanes = 1

    def __init__(self, **limits):
        self.now, self.compute_seconds, self.room = 0.0, [2.0], 1000
        self.served, self.sizes, self.during_pass = [], [], lambda: None
        self.admission = Admission(Limits(**limits))
        self.turns = Turns(self, self.admission, Limits(**limits), lambda: self.now)

    def run(self, lane, stage, inputs):
        if len(inputs) > self.room:
            raise MemoryError
        self.now += 2
        self.during_pass()
        self.served.append(str(inputs.arguments[0][0]))
        self.sizes.append(len(inputs))
        return {"names": inputs.arguments[0]}

    def join(self, caller, passes=0, sequence=0, request=0, working=0):
        reservation = Reservation()
        self.admission.reserve_request(reservation, request)
        self.turns.join(call := QueuedCall(caller, sequence, reservation, working))
        for _ in range(passes):
            self.submit(call)
        return call

    def submit(self, call, samples=1, name=None):
        forward_pass = ForwardPass(
            STAGE, Inputs((np.full(samples, name or call.caller),)), Future()
        )
        self.turns.submit(call, forward_pass)
        return forward_pass.outputs

    def end(self, call):
        self.turns.leave(call)
        self.admission.release(call.reservation)

    def serve(self, passes):
        self.served.clear()
        for _ in range(passes):
            assert self.turns.run_next_pass(0)
        return "".join(self.served)


def test_callers_take_turns_however_many_calls_and_passes_they_have():
    bench = Bench()
    for caller in "aaab":
        bench.join(caller, passes=3)
    assert bench.serve(8) == "abababaa"


def test_a_callers_lowest_sequence_goes_first():
    bench = Bench()
    for sequence in 3, 1, 2:
        bench.submit(bench.join("a", sequence=sequence), name=str(sequence))
    assert bench.serve(3) == "123"


def test_a_new_caller_goes_before_the_second_turns_of_others():
    bench = Bench()
    for caller in "abcde":
        bench.join(caller, passes=2)
    assert bench.serve(2) == "ab"
    bench.join("z", passes=1)
    assert bench.serve(6) == "cdezab"


def test_a_caller_that_arrives_during_a_pass_goes_before_that_callers_next():
    bench = Bench()
    bench.join("a", passes=2)
    bench.during_pass = lambda: bench.served or bench.join("b", passes=1)
    assert bench.serve(3) == "aba"


def test_ever_new_callers_starve_nobody():
    bench, served = Bench(), ""
    bench.join("*", passes=99)
    newcomers = {name: bench.join(name, passes=1) for name in "ab"}
    for name in "cdefghijklmnopqrstuvwxyz":
        served += bench.serve(1)
        if done := newcomers.pop(served[-1], None):
            bench.end(done)
            newcomers[name] = bench.join(name, passes=1)
    assert max(map(len, served.split("*"))) <= 5  # two rounds of three callers


def test_callers_take_turns_when_memory_holds_only_one_of_them():
    bench, order = Bench(max_bytes_in_flight=4000), ""
    calls = [bench.join(caller, working=900 if caller == "b" else 200) for caller in "aaaaaaaabb"]
    while calls:
        admitted = [call for call in calls if call.admitted.done()]
        assert sum(call.reservation.nbytes for call in admitted) <= 1000
        bench.submit(admitted[0])
        order += bench.serve(1)
        bench.end(admitted[0])
        calls.remove(admitted[0])
    assert order == "aaaaababaa"  # Five of a's were admitted before b came.


def test_a_call_for_a_model_gets_the_memory_that_any_other_call_frees():
    bench, other = Bench(max_bytes_in_flight=4000), Reservation()
    bench.admission.reserve(other, 3500)
    call = bench.join("a", working=3000)
    assert not call.admitted.done()
    bench.admission.release(other)
    assert call.admitted.done()
    assert call.reservation.nbytes == 3000
    with pytest.raises(TooLarge, match="needs 4001 bytes"):
        bench.join("b", working=4001)


def test_a_full_queue_sends_away_the_call_that_is_furthest_from_its_turn():
    bench = Bench(max_calls=4)
    first, second, third = (bench.join("a", passes=1, sequence=n) for n in range(3))
    bench.serve(1)
    newest = bench.join("b", passes=1)
    assert [call.dismissed.done() for call in (first, second, newest)] == [False] * 3
    assert isinstance(third.dismissed.exception(), TurnedAway)
    assert third.dismissed.exception().come_back_in_s == 3  # half of three passes
    assert isinstance(bench.submit(third).exception(), TurnedAway)


def test_waiting_requests_are_bounded_and_a_caller_that_was_sent_away_counts_for_a_while():
    bench = Bench(max_bytes_in_flight=8000)
    calls = [bench.join(caller, request=600, working=1000) for caller in "abc"]
    assert [call.dismissed.done() for call in calls] == [False, False, True]
    assert bench.turns.load().callers == 3
    bench.now += 7
    assert bench.turns.load().callers == 2


def test_waiting_requests_never_take_the_memory_that_the_next_call_needs():
    bench = Bench(max_bytes_in_flight=8000)
    running = bench.join("a", working=1000)
    first, second = (bench.join(caller, request=400, working=7500) for caller in "bc")
    assert isinstance(second.dismissed.exception(), TurnedAway)
    bench.end(second)
    bench.end(running)
    assert first.admitted.result(0) is None


def test_a_call_that_leaves_runs_no_more_passes():
    bench = Bench()
    leaving, staying = bench.join("a"), bench.join("b", passes=2)
    outputs = bench.submit(leaving)
    bench.end(leaving)
    assert isinstance(outputs.exception(), Cancelled)
    assert bench.serve(2) == staying.caller * 2


def test_abandoning_fails_even_the_running_pass():
    bench = Bench()
    running, waiting = (bench.submit(bench.join(caller)) for caller in "ab")
    bench.during_pass = lambda: bench.turns.abandon(Unavailable("hung"))
    bench.serve(1)
    assert [str(outputs.exception()) for outputs in (running, waiting)] == ["hung"] * 2


def test_the_load_has_no_time_for_a_pass_until_one_has_ended():
    bench, seen = Bench(), []
    bench.join("a", passes=2)
    bench.compute_seconds = [1.5]  # The rest of the two seconds was spent waiting for the device.
    bench.during_pass = lambda: seen.append(bench.turns.load())
    bench.serve(2)
    assert [*seen, bench.turns.load()] == [(1, 0, 2), (1, 1.5, 2), (1, 1.5, 0)]


def test_a_pass_is_split_while_the_device_lacks_memory_and_is_whole_again_later():
    bench = Bench()
    call = bench.join("a")

    def sizes(room):
        bench.room, bench.sizes, outputs = room, [], bench.submit(call, samples=11)
        bench.serve(1)
        assert len(outputs.result()["names"]) == 11
        return bench.sizes

    assert sizes(room=4) == sizes(room=99) == [3, 3, 3, 2]
    bench.now += 301
    assert sizes(room=99) == [11]
    with pytest.raises(OutOfMemory, match="on one sample"):
        sizes(room=0)


def test_a_host_without_memory_for_a_passs_inputs_fails_it():
    bench, outputs = Bench(), Future()
    petabytes = np.broadcast_to(np.float32(0), (2, 1 << 50))
    bench.turns.submit(bench.join("a"), ForwardPass(STAGE, Inputs((petabytes,)), outputs))
    bench.serve(1)
    assert isinstance(outputs.exception(), MemoryError)
