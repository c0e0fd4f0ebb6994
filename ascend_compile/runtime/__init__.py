"""What every target shares: its protocol, limits on lowerings, the memory plan, capture and replay."""
