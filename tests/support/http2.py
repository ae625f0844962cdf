"""A gRPC client at the level of frames, for what a real one never does or never shows."""

import socket
from collections import defaultdict

from h2 import config, connection, events

SERVICE = "/inference.GRPCInferenceService"


def framed(message, flag=0):
    data = message if isinstance(message, bytes) else message.SerializeToString()
    return bytes([flag]) + len(data).to_bytes(4) + data


class _Connection(connection.H2Connection):
    def _receive_goaway_frame(self, frame):
        # h2 takes any GOAWAY for the end, but the streams below its limit go on.
        event = events.ConnectionTerminated()
        event.error_code, event.last_stream_id = frame.error_code, frame.last_stream_id
        return [], [event]


class Peer:
    """Reads, answers pings and gives window back only when it is told to."""

    def __init__(self, served):
        self.socket = socket.create_connection(("127.0.0.1", served.ports["grpc"]), timeout=20)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.h2 = _Connection(config.H2Configuration(header_encoding="ascii"))
        self.headers, self.data = defaultdict(dict), defaultdict(bytes)
        self.resets, self.goaways, self.pongs, self.closed = {}, [], 0, False
        self.h2.initiate_connection()
        self.sync()
        self.sync()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def flush(self):
        if data := self.h2.data_to_send():
            self.socket.sendall(data)

    def open(self, method="ModelInfer", headers=None):
        stream = self.h2.get_next_available_stream_id()
        usual = {":method": "POST", ":scheme": "http", ":path": f"{SERVICE}/{method}"}
        usual |= {":authority": "test", "te": "trailers", "content-type": "application/grpc"}
        self.h2.send_headers(stream, list((usual | (headers or {})).items()))
        return stream

    def send(self, stream, data, end=False, step=16384):
        """Sends as much as the server gives window for, and returns the rest."""
        rest = memoryview(data)
        while rest:
            if not self.h2.local_flow_control_window(stream):
                self.sync()
                self.sync()
            if stream in self.resets or not self.h2.local_flow_control_window(stream):
                return rest
            size = min(step, self.h2.local_flow_control_window(stream))
            self.h2.send_data(stream, bytes(rest[:size]))
            rest = rest[size:]
        if end:
            self.h2.end_stream(stream)
        self.flush()
        return rest

    def call(self, data, headers=None, **options):
        stream = self.open(headers=headers)
        self.send(stream, data, end=True, **options)
        return stream

    def read_until(self, condition):
        while not condition():
            assert not self.closed, "the server closed the connection"
            self.flush()
            try:
                data = self.socket.recv(2**20)
            except ConnectionResetError:
                data = b""
            self.closed = not data
            for event in self.h2.receive_data(data):
                self._note(event)

    def sync(self):
        """Returns once the server has read all that was sent."""
        before = self.pongs
        self.h2.ping(bytes(8))
        self.read_until(lambda: self.pongs > before)

    def status(self, stream):
        self.read_until(lambda: "grpc-status" in self.headers[stream])
        return int(self.headers[stream]["grpc-status"])

    def open_windows(self, *streams):
        for stream in None, *streams:
            self.h2.increment_flow_control_window(2**30, stream)
        self.flush()

    def _note(self, event):
        match event:
            case events.ResponseReceived() | events.TrailersReceived():
                self.headers[event.stream_id].update(event.headers)
            case events.DataReceived():
                self.data[event.stream_id] += event.data
            case events.StreamReset():
                self.resets[event.stream_id] = event.error_code
            case events.ConnectionTerminated():
                self.goaways.append((event.error_code, event.last_stream_id))
            case events.PingAckReceived():
                self.pongs += 1
