"""trireme batch: answers a file in the format of OpenAI's Batch API."""
