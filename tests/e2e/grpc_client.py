"""The messages and stubs of proto/, and a way to reach a test server with them."""

import sys

import grpc
from harness import REPOSITORY

sys.path.append(str(REPOSITORY / "proto"))
pb, pb_grpc = grpc.protos_and_services("nibble/v1/inference.proto")

FINISH_REASONS = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


def connect(server, *options):
    return grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0), *options])


def joined(messages):
    """The choices of a stream, by index."""
    choices = {}
    for piece in (piece for message in messages for piece in message.choices):
        choice = choices.setdefault(piece.index, pb.Choice())
        assert choice.finish_reason == pb.FINISH_REASON_UNSPECIFIED
        text = choice.text + piece.text
        reasoning = choice.reasoning_content + piece.reasoning_content
        num_calls = len(choice.tool_calls)
        choice.MergeFrom(piece)
        choice.text, choice.reasoning_content = text, reasoning
        if piece.tool_calls and piece.tool_calls[0].index < num_calls:
            more = choice.tool_calls.pop(num_calls)
            assert not more.id and not more.name
            choice.tool_calls[more.index].arguments_json += more.arguments_json
    return [choices[index] for index in range(len(choices))]
