/// Several of a request's buffers are too large for glibc's fast path, and what glibc frees between idle connections it
/// cannot give back. `platform::allocator` has the settings.
#[cfg(target_os = "linux")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    anteroom::main()
}
