//! No modules import each other in a circle. These tests only read the source, so they need no root.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::Path;
use std::{fs, thread};

use proc_macro2::{Spacing, TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, ItemMod, ItemUse, UseTree, Visibility};

/// Circles are looked for among the top modules, and at every depth inside these.
const CHECKED_INSIDE: [&str; 2] = ["cli", "kubernetes/controller"];

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let tree = Tree::load(&|file| fs::read_to_string(src.join(file)).ok());

    let circles = tree.circles(&CHECKED_INSIDE);

    assert!(circles.is_empty(), "move what both sides need into a module of its own:\n{}", circles.join("\n"));
}

#[test]
fn a_circle_is_found_and_named_however_the_import_is_written() {
    for import in [
        "use crate::a::A;",
        "use crate::{c, a};",
        "use crate::{c::{C, D}, a::{self as other, inner::{A}}};",
        "use super::a::*;",
        "use crate::Exported;",
        "mod inner { use super::super::a::A; }",
        "fn f(_: Vec<crate::a::A>) {}",
        "fn f() { println!(\"{}\", g(super::a::A)); }",
        "struct B { #[arg(value_parser = crate::a::parse)] field: u8 }",
        "struct B { #[cfg(test)] probe: u8, field: crate::a::A }",
        "#[cfg(not(test))] use crate::a::A;",
    ] {
        assert_eq!(with_b(import), ["src: a -> b -> a"], "{import}");
    }
    assert_eq!(with_b("use crate::c::C;"), ["src: a -> b -> c -> a"]);
}

#[test]
fn test_code_and_mere_mentions_make_no_circle() {
    for text in [
        "#[cfg(test)] use crate::a::A;",
        "#[cfg(test)] mod tests { use crate::a::A; }",
        "#[cfg(test)] mod tests;",
        "impl B { #[cfg(test)] fn f(_: crate::a::A) {} }",
        "/// See [`crate::a::A`].\npub(in crate::a) fn f(a: u8) { a; other::a::f(); }",
    ] {
        assert_eq!(with_b(text), [""; 0], "{text}");
    }
}

#[test]
fn a_child_may_import_what_its_parent_passes_on_but_not_what_it_defines() {
    let with_child = |child| {
        let parent = "mod child; mod error; pub use error::Error; struct Own; fn run() { child::run() }";
        let files = [
            ("lib.rs", "mod cli;"),
            ("cli/mod.rs", "mod volume;"),
            ("cli/volume/mod.rs", parent),
            ("cli/volume/error.rs", ""),
            ("cli/volume/child.rs", child),
        ];
        made_up(&files).circles(&["cli"])
    };

    assert_eq!(with_child("use super::Error;"), [""; 0]);
    for import in ["use super::{Error, Own};", "use super::*;", "fn f(_: crate::cli::volume::Own) {}"] {
        assert_eq!(with_child(import), ["src/cli/volume: child -> mod.rs -> child"], "{import}");
    }
}

/// The circles in a tree where `c` imports `a`, and `a` imports `b`.
fn with_b(b: &str) -> Vec<String> {
    let root = "mod a; mod b; mod c; pub use a::Exported;";
    made_up(&[("lib.rs", root), ("a.rs", "use crate::b::B;"), ("b.rs", b), ("c.rs", "use crate::a::A;")]).circles(&[])
}

fn made_up(files: &[(&str, &str)]) -> Tree {
    Tree::load(&|file| files.iter().find(|(name, _)| *name == file).map(|(_, text)| text.to_string()))
}

/// The segments of a path. A module is known by those that follow `crate`.
type Segments = Vec<String>;
type Read<'a> = &'a (dyn Fn(&str) -> Option<String> + Sync);
type Graph<'a> = BTreeMap<&'a str, BTreeSet<&'a str>>;

/// A path as it is written, with the name that it gets if it is in a `use`.
struct Mention {
    path: Segments,
    imported_as: Option<String>,
}

/// Every module outside `cfg(test)`, with the paths that it mentions.
struct Tree(BTreeMap<Segments, Vec<Mention>>);

impl Tree {
    fn load(read: Read) -> Self {
        Self::of_file(Vec::new(), read)
    }

    fn of_file(module: Segments, read: Read) -> Self {
        let stem = if module.is_empty() { "lib".into() } else { module.join("/") };
        let text = read(&format!("{stem}.rs")).or_else(|| read(&format!("{stem}/mod.rs")));
        let file = syn::parse_file(&text.unwrap_or_else(|| panic!("src/{stem} has no file")));
        Self::of_items(module, &file.unwrap_or_else(|error| panic!("src/{stem}: {error}")).items, read)
    }

    fn of_items(module: Segments, items: &[syn::Item], read: Read) -> Self {
        let mut reader = Reader::default();
        items.iter().for_each(|item| reader.visit_item(item));
        let mut tree = BTreeMap::from([(module.clone(), reader.mentions)]);
        // Unoptimised parsing takes nearly all the time, so each file gets a thread.
        thread::scope(|scope| {
            let mut files = Vec::new();
            for child in reader.children {
                let path = [module.clone(), vec![child.ident.to_string()]].concat();
                match &child.content {
                    Some((_, items)) => tree.extend(Self::of_items(path, items, read).0),
                    None => files.push(scope.spawn(move || Self::of_file(path, read))),
                }
            }
            tree.extend(files.into_iter().flat_map(|file| file.join().expect("the file is parsed").0));
        });
        Self(tree)
    }

    fn circles(&self, folders: &[&str]) -> Vec<String> {
        let folders: Vec<Segments> = folders.iter().map(|it| it.split('/').map(String::from).collect()).collect();
        folders.iter().for_each(|folder| assert!(self.0.contains_key(folder), "there is no module {folder:?}"));
        let is_checked = |scope: &&Segments| scope.is_empty() || folders.iter().any(|it| scope.starts_with(it));
        let mut circles = Vec::new();
        for scope in self.0.keys().filter(is_checked) {
            let (graph, folder) = (self.graph(scope), [&["src".to_owned()], &scope[..]].concat().join("/"));
            let found = graph.keys().filter_map(|start| shortest_circle(&graph, start));
            circles.extend(found.map(|circle| format!("{folder}: {}", circle.join(" -> "))));
        }
        circles
    }

    /// Who imports whom, among the file of `scope` and its children. A child stands for all that is inside it.
    fn graph<'a>(&'a self, scope: &[String]) -> Graph<'a> {
        let own_file = if scope.is_empty() { "lib.rs" } else { "mod.rs" };
        let part = |module: &'a Segments| Some(module.strip_prefix(scope)?.first().map_or(own_file, String::as_str));
        let mut graph = Graph::new();
        for (module, mentions) in &self.0 {
            let Some(from) = part(module) else { continue };
            let targets = mentions.iter().filter_map(|it| part(self.resolve(scope, module, &it.path)?));
            graph.entry(from).or_default().extend(targets.filter(|to| *to != from));
        }
        graph
    }

    /// The module that a path leads to, through any imports, but no deeper than a child of `scope`.
    /// `None` if it leads to another crate or to a local name.
    fn resolve(&self, scope: &[String], from: &[String], path: &[String]) -> Option<&Segments> {
        let mut at = from.to_vec();
        for (index, name) in path.iter().enumerate() {
            match name.as_str() {
                "crate" => at.clear(),
                "super" => drop(at.pop()),
                "self" => {}
                _ if self.0.contains_key(&[&at, &path[index..=index]].concat()) => {
                    at.push(name.clone());
                    if at.len() > scope.len() {
                        break;
                    }
                }
                _ => {
                    let imports = |it: &&Mention| it.imported_as.as_ref() == Some(name) && it.path[0] != *name;
                    match self.0.get(&at)?.iter().find(imports) {
                        Some(import) => return self.resolve(scope, &at, &[&import.path, &path[index + 1..]].concat()),
                        None if index == 0 => return None,
                        None => break,
                    }
                }
            }
        }
        self.0.get_key_value(&at).map(|(module, _)| module)
    }
}

/// Passes only through names that sort after `start`, so that a circle is found from just one of its members.
fn shortest_circle<'a>(graph: &Graph<'a>, start: &'a str) -> Option<Vec<&'a str>> {
    let (mut routes, mut seen) = (VecDeque::from([vec![start]]), BTreeSet::new());
    while let Some(route) = routes.pop_front() {
        for &next in graph.get(route.last()?).into_iter().flatten() {
            let longer = [&route[..], &[next]].concat();
            if next == start {
                return Some(longer);
            } else if next > start && seen.insert(next) {
                routes.push_back(longer);
            }
        }
    }
    None
}

/// Collects what one module mentions, and the modules that it declares.
#[derive(Default)]
struct Reader<'ast> {
    mentions: Vec<Mention>,
    children: Vec<&'ast ItemMod>,
    /// Whether the innermost node that is being visited has `#[cfg(test)]`.
    is_test: bool,
}

impl Reader<'_> {
    fn add_use(&mut self, prefix: &[String], tree: &UseTree) {
        let with = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        let (path, imported_as) = match tree {
            UseTree::Path(it) => return self.add_use(&with(&it.ident), &it.tree),
            UseTree::Group(it) => return it.items.iter().for_each(|tree| self.add_use(prefix, tree)),
            UseTree::Name(it) if it.ident == "self" => (prefix.to_vec(), prefix.last().cloned()),
            UseTree::Name(it) => (with(&it.ident), Some(it.ident.to_string())),
            UseTree::Rename(it) => (with(&it.ident), Some(it.rename.to_string())),
            UseTree::Glob(_) => (prefix.to_vec(), None),
        };
        self.mentions.push(Mention { path, imported_as });
    }

    /// A single name is local, or has a `use` of its own.
    fn add_inline(&mut self, path: Segments) {
        if path.len() > 1 {
            self.mentions.push(Mention { path, imported_as: None });
        }
    }
}

fn is_cfg_test(attribute: &Attribute) -> bool {
    attribute.path().is_ident("cfg") && attribute.parse_args::<syn::Ident>().is_ok_and(|word| word == "test")
}

/// Visits these nodes as usual, and takes back what was found in one that has `#[cfg(test)]`.
macro_rules! unless_test {
    ($($method:ident: $node:ident),+) => {$(
        fn $method(&mut self, node: &'ast syn::$node) {
            let (outer, found) = (std::mem::take(&mut self.is_test), self.mentions.len());
            visit::$method(self, node);
            if std::mem::replace(&mut self.is_test, outer) {
                self.mentions.truncate(found);
            }
        }
    )+};
}

impl<'ast> Visit<'ast> for Reader<'ast> {
    unless_test!(
        visit_item: Item, visit_impl_item: ImplItem, visit_trait_item: TraitItem, visit_field: Field,
        visit_variant: Variant, visit_fn_arg: FnArg, visit_stmt: Stmt, visit_expr: Expr, visit_arm: Arm,
        visit_field_value: FieldValue
    );

    fn visit_attribute(&mut self, attribute: &'ast Attribute) {
        self.is_test |= is_cfg_test(attribute);
        visit::visit_attribute(self, attribute);
    }

    fn visit_item_mod(&mut self, module: &'ast ItemMod) {
        if !module.attrs.iter().any(is_cfg_test) {
            self.children.push(module);
        }
    }

    fn visit_item_use(&mut self, item: &'ast ItemUse) {
        self.is_test |= item.attrs.iter().any(is_cfg_test);
        self.add_use(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &'ast syn::Path) {
        self.add_inline(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_visibility(&mut self, _: &'ast Visibility) {}

    /// syn leaves the arguments of macros and attributes as tokens.
    fn visit_token_stream(&mut self, tokens: &'ast TokenStream) {
        let mut streams = vec![tokens.clone()];
        while let Some(stream) = streams.pop() {
            let (mut path, mut continues) = (Vec::new(), false);
            for token in stream {
                match token {
                    TokenTree::Punct(it) if it.as_char() == ':' => continues |= it.spacing() == Spacing::Joint,
                    token => {
                        if !std::mem::take(&mut continues) || !matches!(token, TokenTree::Ident(_)) {
                            self.add_inline(std::mem::take(&mut path));
                        }
                        match token {
                            TokenTree::Ident(name) => path.push(name.to_string()),
                            TokenTree::Group(group) => streams.push(group.stream()),
                            _ => {}
                        }
                    }
                }
            }
            self.add_inline(path);
        }
    }
}
