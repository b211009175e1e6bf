//! The entry point of the stowage program.

fn main() -> std::process::ExitCode {
    stowage::run()
}
