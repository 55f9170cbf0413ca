"""Problems from a file or the Hub."""
