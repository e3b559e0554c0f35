"""What any group of Ray actors needs: a cluster, placement, calls and a heartbeat."""
