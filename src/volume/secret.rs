//! A text in which each line is a secret or a comment. Several lines let one secret take over from another.

const MIN_SECRET_BYTES: usize = 16;
pub const MAX_SECRETS: usize = 8;

/// Gives at least one. The error completes a sentence about the text.
pub fn secrets_in(text: &str) -> Result<Vec<&str>, String> {
    // Text that anyone could guess must not pass for a secret.
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    let secrets: Vec<_> = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
    if secrets.iter().any(|line| line.starts_with("-----")) {
        return Err("is a PEM file, whose first line would count as a secret".into());
    }
    if secrets.is_empty() || secrets.iter().any(|secret| secret.len() < MIN_SECRET_BYTES) {
        return Err(format!("is empty or has a secret that is too short, under {MIN_SECRET_BYTES} characters"));
    }
    if secrets.len() > MAX_SECRETS {
        return Err(format!("has more than {MAX_SECRETS} lines, each of which counts as a secret"));
    }
    Ok(secrets)
}
