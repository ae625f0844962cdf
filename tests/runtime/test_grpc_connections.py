"""The nghttp2 transport's own bounds, and its frames where gRPC's protocol prescribes them."""

import socket
import zlib

import numpy as np
import pytest
from h2.settings import SettingCodes

from batchyard_runtime.transports import http2_call, http2_connection, listener
from tests.runtime.test_grpc_transports import ONE, number, stub_of, values_run, vector
from tests.support import graphs
from tests.support.http2 import Peer, framed
from tests.support.servers import eventually

REQUEST = framed(number(1))
PACKED = framed(zlib.compress(REQUEST[5:]), 1)
NO_ERROR, CANCEL = 0, 8
UNAVAILABLE = 14


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(listener, "SWEEP_SECONDS", 0.01)
    monkeypatch.setattr(http2_connection, "_SWEEPS_UNTIL_PING", 10)
    monkeypatch.setattr(http2_connection, "_SWEEPS_AFTER_PING", 150)


def connections(served):
    return list(served.server._grpc.connections)


def answered(served):
    return served.metric("nv_inference_request_success")


@pytest.mark.parametrize(
    ("data", "headers", "status", "words"),
    [
        (b"", {}, 12, "got none"),
        (REQUEST * 2, {}, 12, "got more"),
        (REQUEST[:-1], {}, 13, "in the middle"),
        (REQUEST[:3], {}, 13, "in the middle"),
        (PACKED, {}, 13, "flag is 1"),
        (framed(b"", 2), {"grpc-encoding": "gzip"}, 13, "flag is 2"),
        (PACKED, {"grpc-encoding": "gzip"}, 13, "not valid gzip"),
        (PACKED, {"grpc-encoding": "snappy"}, 12, "use gzip, deflate or none"),
        (REQUEST, {"grpc-timeout": "soon"}, 3, "such as 250m"),
        (REQUEST, {"content-type": "application/json"}, 3, "HTTP port"),
        (REQUEST, {":method": "GET"}, 3, "HTTP port"),
    ],
    ids=range(11),
)
def test_a_call_that_breaks_the_protocol_fails_alone(serve, data, headers, status, words):
    served = serve(graphs.times(2))
    with Peer(served) as peer:
        stream = peer.call(data, headers)
        assert peer.status(stream) == status
        assert words in peer.headers[stream]["grpc-message"]
        assert peer.headers[stream][":status"] == ("415" if words == "HTTP port" else "200")
        assert peer.status(peer.call(REQUEST, {"grpc-encoding": "snappy"})) == 0
    assert answered(served) == 1


def test_a_deadline_that_has_passed_on_arrival(serve):
    served = serve(graphs.times(2))
    with Peer(served) as peer:
        assert peer.status(peer.call(REQUEST, {"grpc-timeout": "1n"})) == 4
    assert answered(served) == 0


def test_many_cancellations_do_not_end_the_connection(serve):
    served = serve(graphs.times(2))
    gate = served.hold(ONE)
    with Peer(served) as peer:
        # More than libnghttp2 allows by default, as when a burst misses its deadlines.
        for _ in range(1500):
            stream = peer.open()
            peer.h2.send_data(stream, framed(number(7)), end_stream=True)
            peer.h2.reset_stream(stream, CANCEL)
        peer.sync()
        gate.open()
        assert peer.status(peer.call(REQUEST)) == 0
        assert not peer.goaways
    assert values_run(gate) == [1, 1]


def test_a_large_message_is_refused_at_its_prefix_and_the_caller_told_to_stop(serve):
    with Peer(serve(graphs.times(2))) as peer:
        stream = peer.open()
        peer.send(stream, b"\0\xff\xff\xff\xff")
        peer.read_until(lambda: stream in peer.resets)
        assert (peer.status(stream), peer.resets[stream]) == (8, NO_ERROR)


def test_a_stream_that_ends_early_first_sends_the_replies_that_wait_for_window(serve):
    with Peer(serve(graphs.identity(["n"]))) as peer:
        stream = peer.open("ModelStreamInfer", {"triton_grpc_error": "true"})
        peer.send(stream, framed(vector(np.ones(50_000))) + framed(b"\xff"))
        peer.read_until(lambda: len(peer.data[stream]) == 65535)
        peer.open_windows(stream)
        peer.read_until(lambda: stream in peer.resets)
        assert (peer.status(stream), len(peer.data[stream]) > 200_000) == (3, True)


def test_calls_beyond_the_advertised_limit_are_not_taken(serve, monkeypatch):
    monkeypatch.setattr(http2_connection, "MOST_CALLS", 2)
    with Peer(serve(graphs.times(2))) as peer:
        assert peer.h2.remote_settings.max_concurrent_streams == 2
        peer.h2.remote_settings[SettingCodes.MAX_CONCURRENT_STREAMS] = 3
        peer.h2.remote_settings.acknowledge()
        streams = [peer.open() for _ in range(3)]
        peer.read_until(lambda: peer.goaways)
        assert peer.goaways[0][1] == streams[1]


@pytest.mark.parametrize("sent", [b"GET / HTTP/1.1\r\nHost: test\r\n\r\n", b"\x16\x03\x01" * 20])
def test_another_protocol_is_hung_up_on(serve, sent):
    served = serve(graphs.times(2))
    with Peer(served), socket.create_connection(("127.0.0.1", served.ports["grpc"])) as other:
        eventually(lambda: len(connections(served)) == 2)
        other.sendall(sent)
        eventually(lambda: len(connections(served)) == 1)


def test_a_stream_whose_replies_are_not_read_stops_being_read_and_others_go_on(serve):
    served, request = serve(graphs.identity(["n"])), framed(vector(np.ones(25_000)))
    with Peer(served) as peer:
        peer.open_windows()
        stream = peer.open("ModelStreamInfer")
        rest = peer.send(stream, request * 100)
        assert len(rest) > len(request) * 20
        assert peer.status(peer.call(framed(vector([1])))) == 0
        peer.h2.increment_flow_control_window(2**30, stream)
        for _ in range(1000):
            if not (rest := peer.send(stream, rest, end=True)):
                break
        assert peer.status(stream) == 0
    assert answered(served) == 101


def test_calls_wait_while_a_connections_replies_are_not_read(serve, monkeypatch):
    monkeypatch.setattr(http2_connection, "_MOST_UNSENT_BYTES", 1000)
    served = serve(graphs.identity(["n"]))
    with Peer(served) as peer:
        first = peer.call(framed(vector(np.ones(50_000))))
        peer.read_until(lambda: peer.data[first])
        second = peer.call(framed(vector([1])))
        peer.sync()
        assert (answered(served), served.pending) == (1, 0)
        peer.open_windows(first)
        assert (peer.status(first), peer.status(second)) == (0, 0)


def test_on_a_crowded_connection_calls_take_turns_and_all_finish(serve, monkeypatch):
    monkeypatch.setattr(http2_call, "_CROWDED_BYTES", 1000)
    served, request = serve(graphs.identity(["n"])), vector(np.ones(2**20))
    with Peer(served) as peer:
        first, second = peer.open(), peer.open()
        assert not peer.send(first, framed(request)[:-1])
        assert peer.send(second, framed(request))
    stub = stub_of(served)
    calls = [stub.ModelInfer.future(request) for _ in range(8)]
    assert all(call.result().raw_output_contents == request.raw_input_contents for call in calls)
    assert [each.buffered for each in connections(served)] == [0]


def test_a_connection_holds_only_so_many_unfinished_bytes(serve, monkeypatch):
    monkeypatch.setattr(http2_call, "_CROWDED_BYTES", 1000)
    monkeypatch.setattr(http2_call, "_MOST_BUFFERED_BYTES", 50_000)
    served = serve(graphs.identity(["n"]), {"max_request_bytes": 50_000})
    request = framed(vector(np.ones(10_000)))
    with Peer(served) as peer:
        streams = [peer.open() for _ in range(3)]
        for stream in streams:
            peer.send(stream, request[:-1])
        assert peer.status(streams[2]) == UNAVAILABLE
        peer.open_windows()
        for stream in streams[:2]:
            peer.send(stream, request[-1:], end=True)
            assert peer.status(stream) == 0


def test_a_half_sent_request_is_given_up_but_an_idle_stream_is_not(serve, impatient):
    with Peer(serve(graphs.times(2))) as peer:
        idle, half = peer.open("ModelStreamInfer"), peer.open()
        peer.send(half, REQUEST[:10])
        assert peer.status(half) == UNAVAILABLE
        peer.send(idle, REQUEST, end=True)
        assert peer.status(idle) == 0


def test_only_a_client_that_answers_no_ping_is_dropped(serve, impatient):
    served = serve(graphs.times(2))
    gate = served.hold(ONE)
    with Peer(served) as vanished:
        vanished.call(framed(number(7)))
        eventually(lambda: served.metric("nv_inference_request_failure", reason="CANCELED"))
    gate.open()
    assert gate.first.result() == 2
    assert values_run(gate) == [1]


def test_a_client_that_never_reads_its_socket_is_dropped(serve, impatient):
    served = serve(graphs.identity(["n"]))
    with Peer(served) as peer:
        peer.open_windows(peer.call(framed(vector(np.ones(2**22)))))
        eventually(lambda: any(each._congested for each in connections(served)))
        eventually(lambda: not connections(served))


def test_a_drain_sends_callers_away_once_and_takes_the_calls_that_cross_its_notice(serve):
    served = serve(graphs.times(2))

    async def drain():
        served.server.drain()

    with Peer(served) as peer:
        served.on_loop(drain()).result()
        crossing = peer.call(REQUEST)
        assert peer.status(crossing) == 0
        peer.read_until(lambda: peer.closed)
        assert peer.goaways == [(NO_ERROR, 2**31 - 1), (NO_ERROR, crossing)]
    with Peer(served) as back:
        assert [back.status(back.call(REQUEST)) for _ in range(3)] == [0] * 3
        assert not back.goaways


def test_a_stop_does_not_wait_for_a_client_that_ignores_it(serve):
    served = serve(graphs.times(2), {"exit_timeout": 600})
    with Peer(served) as peer:
        served.on_loop(served.server.stop()).result(60)
        peer.h2.data_to_send = bytes
        peer.read_until(lambda: peer.closed)
        assert peer.goaways[-1] == (NO_ERROR, 0)
