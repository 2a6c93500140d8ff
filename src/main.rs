//! The `gpufence` binary: the agent, and the commands that talk to it. All its code is in the library.

fn main() -> std::process::ExitCode {
    gpufence::main()
}
