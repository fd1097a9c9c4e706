"""The real torchrun, with every socket on loopback. On its own, its store listens on all interfaces.

python benchmarks/loopback_torchrun.py --nproc-per-node 2 script.py
"""

import os
import socket
import sys

from torch.distributed import TCPStore, run

if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    # torchrun's own multi-tenant store on this port then joins this server, and opens none.
    store = TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    run.main(["--master-addr", "127.0.0.1", "--master-port", str(port), *sys.argv[1:]])
