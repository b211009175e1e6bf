fn main() -> std::process::ExitCode {
    stowage::run()
}
