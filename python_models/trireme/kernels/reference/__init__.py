"""Every operation in plain torch: the oracle for the other back ends."""
