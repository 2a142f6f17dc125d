from trireme.backend.detokenizer import TritonPythonModel
