from trireme.backend.llm import TritonPythonModel
