# llama-cpp-python forces this option on, but never loads the library, which doubles the build time.
set(LLAMA_BUILD_COMMON OFF)
