from trireme.backend.tokenizer import TritonPythonModel
