//! The attribute that `ondue-sdk` re-exports.

use proc_macro::TokenStream;
use quote::quote;
use syn::meta::ParseNestedMeta;
use syn::punctuated::Punctuated;

/// Makes a function `fn(Task<P>) -> Result<R>` the crate's executor. It stays callable, for tests.
///
/// `#[executor(config = ["url"], secrets = ["token"])]` declares all that the plugin reads from its manifest, and the
/// daemon then refuses a manifest that has anything else. If only one of the two lists is given, the other is empty.
/// With `check = function` beside them, it also refuses a manifest for which that `fn() -> Result<T>` returns an error.
#[proc_macro_attribute]
pub fn executor(arguments: TokenStream, item: TokenStream) -> TokenStream {
    let (mut declared, mut check) = (None::<String>, None::<syn::Path>);
    let parser = syn::meta::parser(|argument| {
        let lines = declared.get_or_insert_default();
        if argument.path.is_ident("check") {
            lines.push_str("check\n");
            return argument.value()?.parse().map(|path| check = Some(path));
        }
        declare(&argument, lines)
    });
    syn::parse_macro_input!(arguments with parser);
    let function = syn::parse_macro_input!(item as syn::ItemFn);
    if let Some(asyncness) = function.sig.asyncness {
        let why = "an executor is a plain function: the daemon runs other tasks while it waits";
        return syn::Error::new_spanned(asyncness, why).to_compile_error().into();
    }
    let name = &function.sig.ident;
    let section = declared.map(|lines| {
        let (length, bytes) = (lines.len(), syn::LitByteStr::new(lines.as_bytes(), name.span()));
        quote! {
            // In WebAssembly this makes a custom section, which the daemon reads without running the plugin.
            #[cfg(target_family = "wasm")]
            #[unsafe(link_section = "ondue:reads")]
            static __READS: [u8; #length] = *#bytes;
        }
    });
    let check = check.map(|check| quote! { if let Some(outcome) = __sdk::check(#check) { return outcome; } });
    quote! {
        #function

        const _: () = {
            use ::ondue_sdk::__private as __sdk;

            #section

            struct __Executor;

            impl __sdk::Guest for __Executor {
                fn run(param: ::std::string::String) -> __sdk::Outcome {
                    #check
                    __sdk::run(self::#name, &param)
                }
            }

            #[cfg(target_family = "wasm")]
            __sdk::export!(__Executor with_types_in __sdk::bindings);
            #[cfg(not(target_family = "wasm"))]
            const _: fn(::std::string::String) -> __sdk::Outcome = <__Executor as __sdk::Guest>::run;
        };
    }
    .into()
}

/// Adds a line `config <name>` or `secret <name>` for each name in one of the attribute's lists.
fn declare(list: &ParseNestedMeta<'_>, lines: &mut String) -> syn::Result<()> {
    let kind = match list.path.get_ident() {
        Some(name) if name == "config" => "config",
        Some(name) if name == "secrets" => "secret",
        _ => return Err(list.error("expected `config = [...]`, `secrets = [...]` or `check = function`")),
    };
    let value = list.value()?;
    let names;
    syn::bracketed!(names in value);
    for name in Punctuated::<syn::LitStr, syn::Token![,]>::parse_terminated(&names)? {
        lines.push_str(&format!("{kind} {}\n", name.value()));
    }
    // The linker may drop an empty section, and an empty list is a declaration too.
    lines.push('\n');
    Ok(())
}
