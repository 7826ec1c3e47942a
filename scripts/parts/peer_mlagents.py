"""`mlagents-learn`, listening on loopback alone. It runs in that package's own environment."""

import grpc
from mlagents.trainers import learn

if __name__ == "__main__":
    server = type(grpc.server(None))
    listen = server.add_insecure_port
    server.add_insecure_port = lambda self, at: listen(self, f"127.0.0.1:{at.rpartition(':')[2]}")
    learn.main()
