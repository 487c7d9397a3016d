fn main() -> std::process::ExitCode {
    anteroom::main()
}
