"""Asks a driver for its plugin info through Python's grpcio, and prints each answer in hexadecimal.

usage: grpcio_client.py SOCKET [AUTHORITY]
"""

import sys

try:
    import grpc
except ImportError:
    sys.exit("install the package python3-grpcio, as scripts/test does")


def main(socket: str, authority: str | None = None) -> None:
    options = [("grpc.default_authority", authority)] if authority else []
    with grpc.insecure_channel(f"unix://{socket}", options) as channel:
        get_plugin_info = channel.unary_unary("/csi.v1.Identity/GetPluginInfo")
        # Later calls refer to the first one's headers by their place in the HPACK table.
        for _ in range(3):
            print(get_plugin_info(b"", timeout=60).hex())


if __name__ == "__main__":
    main(*sys.argv[1:])
