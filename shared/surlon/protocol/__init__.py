"""What the coordinator and the sites agree on: messages, sums, masks and who takes part."""
