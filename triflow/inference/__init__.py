"""Questions to a flow, given what is known of some columns."""
