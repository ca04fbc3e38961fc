/* An empty module, so that the library is built, installed and found as an extension. */

#define Py_LIMITED_API 0x030A0000
#include <Python.h>

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels"};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModuleDef_Init(&definition); }
