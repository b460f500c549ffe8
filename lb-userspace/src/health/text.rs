//! Makes other hosts' text fit for a status line.

const MAX_CHARS: usize = 160;

/// Bounds `text`, and drops whatever could move a terminal's cursor or reorder a line.
pub fn one_line(text: &str) -> String {
    let mut kept = text
        .chars()
        .map(|c| if c.is_whitespace() { ' ' } else { c })
        .filter(|&c| !c.is_control() && !sets_direction(c));
    let mut line: String = kept.by_ref().take(MAX_CHARS).collect();
    if kept.next().is_some() {
        line.push_str("...");
    }
    line
}

fn sets_direction(c: char) -> bool {
    matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_go_and_long_text_is_cut() {
        assert_eq!(one_line("a\nb\u{1b}[2J\u{202e}\u{9b}é"), "a b[2Jé");
        assert_eq!(one_line(&"é".repeat(1000)), "é".repeat(MAX_CHARS) + "...");
    }
}
