"""What runs a lowered graph on a card: ACL graphs, GE and derived weights."""
