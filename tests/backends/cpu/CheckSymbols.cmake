# Fails if OBJECT, built for the instruction set ISA, offers the linker a function that another
# object could define too. The linker keeps one copy, which could then run on a CPU without ISA.
execute_process(COMMAND "${NM}" --defined-only --extern-only "${OBJECT}"
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [TW] [^\n]+" functions "${symbols}")
if(NOT functions)
  message(FATAL_ERROR "${OBJECT} defines no functions")
endif()
string(LENGTH "${ISA}" length)
list(FILTER functions EXCLUDE REGEX "3cpu${length}${ISA}|__clang_call_terminate")
if(functions)
  list(JOIN functions "\n" functions)
  message(FATAL_ERROR "These are outside kamerton::cpu::${ISA}; inline or move them:\n${functions}")
endif()
