//! Cuts a SQL script into statements and clauses. Real scripts hold much that no parser knows
//! (`\restrict`, `CREATE INDEX ASYNC`, extensions), so only the parts that matter are parsed.

use sqlparser::{
    dialect::PostgreSqlDialect,
    tokenizer::{Token, TokenWithSpan, Tokenizer},
};

pub type Tokens<'a> = &'a [TokenWithSpan];

/// Calls `each` with every statement's tokens, without comments, and its first line.
pub fn for_each(script: &str, mut each: impl FnMut(Tokens) -> Result<(), String>) -> Result<(), String> {
    let (mut text, mut first_line, mut in_copy_data) = (String::new(), 0, false);
    let mut is_undoing = false;
    let (mut lines, mut next_try) = (script.split_inclusive('\n').enumerate().peekable(), 0);
    while let Some((number, line)) = lines.next() {
        if text.is_empty() {
            first_line = number as u64;
        }
        // psql's own commands and the rows of a COPY are not SQL, and a migration's way back is not run.
        is_undoing = direction(line).unwrap_or(is_undoing);
        let skipped = is_undoing || in_copy_data || line.trim_start().starts_with('\\');
        in_copy_data &= line.trim_end() != "\\.";
        text.push_str(if skipped { "\n" } else { line });
        let is_last = lines.peek().is_none();
        if !is_last && (skipped || !line.trim_end().ends_with(';') || text.len() < next_try) {
            continue;
        }
        // Tokens take far more memory than text, so take a statement at a time where possible.
        let mut tokens = Vec::new();
        let outcome =
            Tokenizer::new(&PostgreSqlDialect {}, &text).tokenize_with_location_into_buf(&mut tokens);
        tokens.retain(|token| !matches!(token.token, Token::Whitespace(_) | Token::EOF));
        match outcome {
            Err(error) if is_last => {
                return Err(format!("line {}: {}", first_line + error.location.line, error.message));
            }
            Ok(()) if is_last || tokens.last().is_some_and(|last| last.token == Token::SemiColon) => {}
            // That semicolon was in a string or a comment. Doubling keeps a long one linear.
            _ => {
                next_try = if text.len() > 16 << 10 { text.len() * 2 } else { 0 };
                continue;
            }
        }
        for statement in tokens.split(|token| token.token == Token::SemiColon).filter(|s| !s.is_empty()) {
            in_copy_data = starts_with(statement, "COPY") && find(statement, "FROM STDIN").is_some();
            let line = first_line + statement[0].span.start.line;
            // It comes with text that is pasted from a page, and would make one word of two.
            let is_joined = |token: &TokenWithSpan| matches!(&token.token, Token::Word(word) if word.quote_style.is_none() && word.value.contains('\u{a0}'));
            if let Some(token) = statement.iter().find(|token| is_joined(token)) {
                return Err(format!(
                    "line {}: it has a no-break space; use a plain one",
                    first_line + token.span.start.line
                ));
            }
            each(statement).map_err(|error| format!("line {line}: {error}"))?;
        }
        text.clear();
        next_try = 0;
    }
    Ok(())
}

/// True where the "down" half of a goose, dbmate or sql-migrate file begins, false at an "up".
fn direction(line: &str) -> Option<bool> {
    let marker = line.trim().strip_prefix("--")?.trim().to_lowercase();
    let word = ["+goose ", "migrate:", "+migrate "].iter().find_map(|tool| marker.strip_prefix(tool))?;
    ["up", "down"].iter().position(|way| word.starts_with(way)).map(|way| way == 1)
}

fn is_word(token: &TokenWithSpan, word: &str) -> bool {
    matches!(&token.token, Token::Word(w) if w.quote_style.is_none() && w.value.eq_ignore_ascii_case(word))
}

pub fn starts_with(tokens: Tokens, words: &str) -> bool {
    words.split(' ').enumerate().all(|(at, word)| tokens.get(at).is_some_and(|token| is_word(token, word)))
}

/// Steps over `words` if they come next.
pub fn eat(tokens: &mut Tokens, words: &str) -> bool {
    let found = starts_with(tokens, words);
    if found {
        *tokens = &tokens[words.split(' ').count()..];
    }
    found
}

/// The places that are inside no brackets; an outermost bracket is itself one.
fn outermost<'a>(tokens: Tokens<'a>) -> impl Iterator<Item = usize> + 'a {
    let mut depth = 0usize;
    (0..tokens.len()).filter(move |&at| match tokens[at].token {
        Token::LParen | Token::LBracket => {
            depth += 1;
            depth == 1
        }
        Token::RParen | Token::RBracket => {
            depth = depth.saturating_sub(1);
            depth == 0
        }
        _ => depth == 0,
    })
}

/// What follows `words`, outside any brackets.
pub fn find<'a>(tokens: Tokens<'a>, words: &str) -> Option<Tokens<'a>> {
    outermost(tokens).map(|at| &tokens[at..]).find_map(|mut rest| eat(&mut rest, words).then_some(rest))
}

/// What comes before the first of `words`, outside any brackets.
pub fn until<'a>(tokens: Tokens<'a>, words: &[&str]) -> Tokens<'a> {
    let end = outermost(tokens).find(|&at| words.iter().any(|words| starts_with(&tokens[at..], words)));
    &tokens[..end.unwrap_or(tokens.len())]
}

pub fn clauses(tokens: Tokens) -> Vec<Tokens> {
    let commas = outermost(tokens).filter(|&at| tokens[at].token == Token::Comma);
    let mut start = 0;
    let parts = commas.chain([tokens.len()]).map(|end| &tokens[std::mem::replace(&mut start, end + 1)..end]);
    parts.filter(|part| !part.is_empty()).collect()
}

/// Steps over a bracketed list, and returns its items.
pub fn list<'a>(tokens: &mut Tokens<'a>) -> Result<Vec<Tokens<'a>>, String> {
    if tokens.first().is_none_or(|token| token.token != Token::LParen) {
        return Err("expected a list in brackets".into());
    }
    let close = outermost(tokens).nth(1).ok_or("a bracket is never closed")?;
    let items = clauses(&tokens[1..close]);
    *tokens = &tokens[close + 1..];
    Ok(items)
}

/// Steps over a name, folded as PostgreSQL folds it.
pub fn name(tokens: &mut Tokens) -> Result<String, String> {
    let name = match tokens.first().map(|token| &token.token) {
        Some(Token::Word(word)) if word.quote_style.is_some() => word.value.clone(),
        Some(Token::Word(word)) => word.value.to_ascii_lowercase(),
        Some(other) => return Err(format!("expected a name, found `{other}`")),
        None => return Err("expected a name".into()),
    };
    *tokens = &tokens[1..];
    Ok(name[..name.floor_char_boundary(63)].to_owned())
}

/// A statement that swallowed the next one must not hide it.
pub fn lone(tokens: Tokens) -> Result<(), String> {
    match ["CREATE TABLE", "ALTER TABLE"].into_iter().find(|words| find(tokens, words).is_some()) {
        Some(words) => Err(format!("a semicolon is missing before the next {words}")),
        None => Ok(()),
    }
}
