// What the two halves of the emulated CANN runtime share. The error codes are CANN's.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { OK = 0, NOT_EMULATED = 100000, NOT_WHILE_CAPTURING = 107027, OUT_OF_MEMORY = 207001 };
typedef uintptr_t handle;

// Keeps the message for aclGetRecentErrMsg, which torch_npu puts into its exception, and returns the code.
int emulator_fail(int code, const char* message);
