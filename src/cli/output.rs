//! What the commands print.

pub fn print(text: &str) {
    print_to(std::io::stdout(), text);
}

/// Unlike `print!`, it does not panic when the reader has gone, as `head` does.
pub fn print_to(mut stream: impl std::io::Write, text: &str) {
    let _ = stream.write_all(text.as_bytes()).and_then(|()| stream.flush());
}
