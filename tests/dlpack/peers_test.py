"""Passes tensors between a store and NumPy or PyTorch. Usage: peers_test.py BRIDGE_LIBRARY"""

import ctypes
import sys
import unittest
import weakref
from ctypes import c_bool, c_char_p, c_void_p, py_object, pythonapi

import numpy

try:
    import torch
except ImportError:
    torch = None

library = ctypes.PyDLL(sys.argv[1])


def function(source, name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, source))


capsule_of = function(pythonapi, "PyCapsule_New", py_object, c_void_p, c_char_p, c_void_p)
pointer_of = function(pythonapi, "PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
rename = function(pythonapi, "PyCapsule_SetName", ctypes.c_int, py_object, c_char_p)
last_error = function(library, "last_error", c_char_p, c_void_p)
put = function(library, "put", c_void_p, c_void_p, c_char_p, c_void_p, c_bool)
lend = function(library, "lend", c_void_p, c_void_p, c_char_p, c_bool, c_bool)
address_of = function(library, "address_of", c_void_p, c_void_p, c_char_p)
VERSIONED = function(library, "has_versioned", c_bool)()
FRESH = b"dltensor_versioned" if VERSIONED else b"dltensor"
USED = b"used_" + FRESH


class Lent:
    def __init__(self, bridge, name, writable):
        self.arguments = bridge, name, writable, VERSIONED

    def __dlpack__(self, **_):
        return capsule_of(lend(*self.arguments), FRESH, None)

    def __dlpack_device__(self):
        return 1, 0


class Peers(unittest.TestCase):
    def setUp(self):
        self.bridge = function(library, "open_bridge", c_void_p)()

    def put(self, name, tensor):
        capsule = tensor.__dlpack__(max_version=(1, 0)) if VERSIONED else tensor.__dlpack__()
        pointer = pointer_of(capsule, FRESH)
        rename(capsule, USED)
        return put(self.bridge, name, pointer, VERSIONED)

    def assert_shared_if_versioned(self, address, name):
        """The other kind cannot say that it is read-only, so it gets a copy of a read lease."""
        self.assertEqual(address == address_of(self.bridge, name), VERSIONED)

    def test_numpy_arrays_pass_both_ways_in_place(self):
        for code in "f2", "f4", "f8", "c8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?":
            whole = numpy.arange(30).reshape(5, 2, 3).astype(code)
            for array in whole, whole[2:], whole[1, 1, 1, ...], whole[1:2, :1], whole[0, None]:
                name = f"{code} {array.shape}".encode()
                self.assertEqual(self.put(name, array), array.ctypes.data)
                back = numpy.from_dlpack(Lent(self.bridge, name, False))
                self.assert_shared_if_versioned(back.ctypes.data, name)
                numpy.testing.assert_array_equal(back, array, strict=True)
                self.assertFalse(back.flags.writeable)

    def test_each_side_lets_go(self):
        array = numpy.ones(4)
        alive = weakref.ref(array)
        self.put(b"w", array)
        del array
        self.assertIsNone(alive())
        lent = numpy.from_dlpack(Lent(self.bridge, b"w", True))
        self.assertIsNone(address_of(self.bridge, b"w"))
        del lent
        self.assertIsNotNone(address_of(self.bridge, b"w"))

    def test_what_is_not_dense_is_refused(self):
        matrix = numpy.ones((4, 6))
        for array in matrix.T, matrix[:, :3], matrix[::-1], matrix[0, ::2]:
            self.assertIsNone(self.put(b"w", array))
            self.assertIn(b"contiguous", last_error(self.bridge))

    @unittest.skipUnless(torch, "PyTorch is not installed")
    def test_pytorch_writes_through_a_lease(self):
        for dtype in torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2:
            name, tensor = str(dtype).encode(), torch.arange(6.0).reshape(2, 3).to(dtype)
            self.assertEqual(self.put(name, tensor), tensor.data_ptr())
            torch.from_dlpack(Lent(self.bridge, name, True))[1] = 8
            back = torch.from_dlpack(Lent(self.bridge, name, False))
            self.assert_shared_if_versioned(back.data_ptr(), name)
            self.assertEqual((back.dtype, back.float().tolist()), (dtype, [[0, 1, 2], [8, 8, 8]]))


if __name__ == "__main__":
    if torch is None:
        print("SKIPPED: DLPack against PyTorch, which is not installed")
    unittest.main(argv=sys.argv[:1])
