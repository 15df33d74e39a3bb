"""Who a sender is, and what they may do."""
