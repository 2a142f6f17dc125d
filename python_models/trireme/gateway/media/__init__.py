"""A request's images: their room in a body, their data URLs, and fetching them from listed hosts."""
