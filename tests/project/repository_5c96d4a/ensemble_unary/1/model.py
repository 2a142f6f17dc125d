from trireme.backend.unary import TritonPythonModel
