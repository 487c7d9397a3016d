"""Serves /test/Echo on the loopback port that its argument names."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

methods = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
server = grpc.server(ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler("test", methods)])
server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
server.start()
server.wait_for_termination()
