"""What every set of the runtime's tables needs: the clock, locks, and making the tables."""
